"""What a check of the doctor reports."""

from typing import Literal, NamedTuple

Status = Literal["ok", "warning", "problem"]


class Finding(NamedTuple):
    status: Status
    message: str


def or_else(findings: list[Finding], all_well: str) -> list[Finding]:
    return findings or [Finding("ok", all_well)]
