"""How the families of models mark their thinking and their tool calls. The patterns match text with special tokens."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from trl import chat_template_utils as trl_formats

_THINK = r"(?:\w+:)?(?:think|thinking|thought)"  # also <seed:think>
# An added token that is spelled like the value stands for the key.
TAGS = {
    "<think>": rf"[<\[]\|?(?:start_|begin_of_)?{_THINK}\|?[>\]]",
    "</think>": rf"[<\[]\|?(?:/|end_|end_of_){_THINK}\|?[>\]]|<channel\|>",
    "<answer>": r"[<\[]\|?(?:\w+:)?answer\|?[>\]]",
    "</answer>": r"[<\[]\|?/(?:\w+:)?answer\|?[>\]]",
}


class Channels(NamedTuple):
    """A turn made of messages, each with a header that says whether it is thinking or the answer."""

    thinking: str
    end_of_thinking: str
    answer: str


_MESSAGE = r"(?:\A|<\|start\|>assistant)\s*"
_HEADER = r"(?:[^<]|<\|constrain\|>)*"
_BODY = r"(?:<\|message\|>|\Z)"  # a header may be cut off
# By a token that only the family has.
CHANNELS = {
    "<|channel>": Channels(r"<\|channel>(?:thought\n?)?", r"\n?<channel\|>", "(?!)"),  # Gemma 4
    "<|channel|>": Channels(  # gpt-oss, where `analysis` and `commentary` are both no answer
        rf"(?:{_MESSAGE})?<\|channel\|>(?!final){_HEADER}{_BODY}",
        r"<\|end\|>",
        rf"<\|start\|>[^<]*|<\|(?:channel|constrain)\|>[^<]*{_BODY}?",
    ),
    "<|eom|>": Channels(  # Muse
        rf"{_MESSAGE}to=self{_BODY}", r"<\|eom\|>", rf"<\|start\|>[^<]*|\A\s*to=user{_BODY}"
    ),
    "<|content_thinking|>": Channels(r"<\|content_thinking\|>", r"<\|end_message\|>", "(?!)"),  # Inkling
    "<|START_RESPONSE|>": Channels("(?!)", "(?!)", r"<\|(?:START|END)_RESPONSE\|>"),  # Cohere
}


class CallFormat(NamedTuple):
    """`start` and `end` bound a call, also a malformed one. transformers parses what they bound with `field`."""

    start: str
    end: str
    field: dict[str, Any]  # the `tool_calls` field of a response template
    prepared: Callable[[str], str] = str
    argument: str | None = None  # what each argument starts with. The parser would pass over one that is not closed
    is_plain_json: bool = False  # then it is a call only where there are tools, and may be an answer elsewhere


def _trl_field(template: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return template["fields"]["tool_calls"] | changes


def _field(opening: str, closing: str, content: str, name: str, arguments: str, **others: Any) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    patterns = {"open_pattern": opening, "close_pattern": closing}
    return patterns | {"repeats": True, "content": content, "transform": call} | others


def _tagged(pattern: str, **others: Any) -> dict[str, Any]:
    """Arguments between tags. TRL strips them, which would take the indentation off a piece of code."""
    return {"tag_pattern": pattern, "value_parser": {"name": "text", "args": {"strip": False}}} | others


def _python_calls(opening: str, closing: str) -> dict[str, Any]:
    field = _field(opening, closing, "python-call-list", "{name}", "{arguments}", transform_each=True)
    return field | {"repeats": False}


def _lfm2_unescaped(quote: str) -> CallFormat:
    """Some LFM2.5 templates put a string between quotes as it is."""
    field = _trl_field(trl_formats.lfm2_2_5_template)
    values = {"name": "json", "args": {"string_delims": [[quote, quote]], "allow_non_json": True}}
    return CallFormat(*_LFM2, field | {"content_args": field["content_args"] | {"value_parser": values}})


def _olmo_as_list(call: str) -> str:
    """It writes one call on each line."""
    calls = call.removeprefix("<function_calls>").removesuffix("</function_calls>").strip()
    string_or_gap = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|((?<=\))\s*\n)"""
    return f"<function_calls>[{re.sub(string_or_gap, lambda found: ',' if found[1] else found[0], calls)}]"


_TOOL_CALL = "<tool_call>", "</tool_call>"
_LFM2 = r"<\|tool_call_start\|>", r"<\|tool_call_end\|>"
_DEEPSEEK = "<\uff5ctool\u2581calls?\u2581begin\uff5c>", "<\uff5ctool\u2581calls\u2581end\uff5c>"
_DSML = "\uff5cDSML\uff5c"
_NAMED = "{name}", "{content}"
_UNTIL_THE_END = r"\Z"

# A model's format is the first that reads its own template's rendering of a call.
CALL_FORMATS = {
    "Qwen 2.5 and 3": CallFormat(*_TOOL_CALL, _trl_field(trl_formats.qwen3_template)),
    "Qwen 3.5, Qwen3-Coder and Nemotron": CallFormat(
        *_TOOL_CALL,
        _trl_field(
            trl_formats.qwen3_5_template,
            content_args=_tagged(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
        ),
        argument="<parameter=",
    ),
    "GLM and Laguna": CallFormat(
        *_TOOL_CALL,
        _trl_field(
            trl_formats.glm4moe_template,
            content_args=_tagged(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
        ),
        argument="<arg_key>",
    ),
    "Gemma 4": CallFormat(
        r"<\|tool_call>",
        r"<tool_call\|>",
        _trl_field(trl_formats.gemma4_template, open_pattern=r"<\|tool_call>call:(?P<name>[\w.-]+)"),
    ),
    "gpt-oss": CallFormat(  # the recipient stands before or after the channel
        rf"{_MESSAGE}to={_HEADER}<\|(?:channel|message)\|>|(?:{_MESSAGE})?<\|channel\|>{_HEADER}?\bto=",
        r"<\|call\|>",
        _field(r"to=(?:functions\.)?(?P<name>[^\s<]+).*?<\|message\|>", r"<\|(?:call|end)\|>", "json", *_NAMED),
    ),
    "Llama 3": CallFormat(
        r'<\|python_tag\|>|\{"name": "[^"]+", "parameters":'
        r'|\A\s*\{(?=.*"name"\s*:)(?=.*"(?:parameters|arguments)"\s*:)',
        _UNTIL_THE_END,
        _field(r"(?=\{)", r"<\|eo[tm]_id\|>", "json", "{content.name}", "{content.parameters}"),
        is_plain_json=True,
    ),
    "DeepSeek V3 and R1": CallFormat(*_DEEPSEEK, _trl_field(trl_formats.deepseekv3_template)),
    "DeepSeek V3.1": CallFormat(*_DEEPSEEK, _trl_field(trl_formats.deepseekv3_v5_template)),
    "DeepSeek V4": CallFormat(
        f"<{_DSML} ?calls>",
        f"</{_DSML} ?calls>",
        _field(
            f'<{_DSML} ?invoke name="(?P<name>[^"]+)">',
            f"</{_DSML} ?invoke>",
            "xml-inline",
            *_NAMED,
            content_args=_tagged(
                rf'parameter name="(?P<key>[^"]+)" string="(?P<string>\w+)">(?P<value>.*?)</{_DSML} ?parameter>',
                value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
            ),
        ),
        argument='parameter name="',
    ),
    "LFM2": CallFormat(*_LFM2, _python_calls(*_LFM2)),
    "LFM2.5, with bare single quotes": _lfm2_unescaped("'"),
    "LFM2.5, with bare double quotes": _lfm2_unescaped('"'),
    "OLMo 3": CallFormat(
        "<function_calls>", "</function_calls>", _python_calls("<function_calls>", _UNTIL_THE_END), _olmo_as_list
    ),
    "Mistral": CallFormat(
        r"\[TOOL_CALLS\]",
        _UNTIL_THE_END,
        _field(r"\[TOOL_CALLS\](?P<name>[^\[]+)\[ARGS\]", r"(?=\[TOOL_CALLS\])|</s>", "json", *_NAMED),
    ),
    "Muse": CallFormat(
        rf"{_MESSAGE}to=(?!self\b|user\b)[^\s<]+<\|message\|>",
        "</atem:function_calls>",
        _field(
            '<atem:invoke name="(?P<name>[^"]+)">',
            "</atem:invoke>",
            "xml-inline",
            *_NAMED,
            content_args=_tagged('<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>'),
        ),
        argument="<atem:parameter ",
    ),
    "Inkling": CallFormat(
        r"(?:\A|<\|message_model\|>)[^<]*<\|content_invoke_tool_json\|>",
        r"<\|end_message\|>",
        _field(r"<\|content_invoke_tool_json\|>", r"<\|end_message\|>", "json", "{content.name}", "{content.args}"),
    ),
}
