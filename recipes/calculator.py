"""The tool of the `gsm8k_calculator` recipe. The model sees its name, its type hints and its docstring."""

import operator

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(first: float, operation: str, second: float) -> str:
    """Apply one arithmetic operation to two numbers.

    Args:
        first: The number on the left.
        operation: One of +, -, * and /.
        second: The number on the right.
    """
    if operation not in OPERATIONS:
        return f"Unknown operation. The operations are {' '.join(OPERATIONS)}."
    return f"{OPERATIONS[operation](float(first), float(second)):.12g}"
