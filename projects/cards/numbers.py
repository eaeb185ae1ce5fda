"""Card numbers and their check digit."""

from random import Random

CARD_LENGTHS = range(12, 20)


def passes_luhn(number: str) -> bool:
    """Counted from the right, every second digit is doubled. The digits of all must add up to a multiple of ten."""
    total = sum(sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(number)))
    return len(number) in CARD_LENGTHS and total % 10 == 0


def random_number(random: Random, length: int) -> str:
    """Every digit is uniform, so a reader can learn no issuer's prefix."""
    body = "".join(random.choices("0123456789", k=length - 1))
    return next(body + digit for digit in "0123456789" if passes_luhn(body + digit))
