def digits(completions, **_):
    return [sum(map(str.isdigit, str(text))) / 4 for text in completions]
