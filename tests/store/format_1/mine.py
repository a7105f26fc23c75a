def digits(completions, **_):
    return [float(sum(character.isdigit() for character in str(text)) > 1) for text in completions]
