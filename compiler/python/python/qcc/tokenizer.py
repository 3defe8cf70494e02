"""Text to tokens and back."""

from collections.abc import Iterable
from pathlib import Path

from . import _native
from .errors import DataError
from .options import AnyPath


class Tokenizer:
    """A `tokenizer.json`, read once. It stands for its path, as an option and in a pickle."""

    def __init__(self, path: AnyPath) -> None:
        self._tokenizer = _native.Tokenizer(path)
        self.path = Path(path).absolute()
        self.end_tokens = self._tokenizer.end_tokens

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[object, ...]:
        return Tokenizer, (self.path,)

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, with any that the tokenizer puts around a text."""
        return self._tokenizer.encode(text)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`, without the special ones."""
        return self._tokenizer.decode(checked(tokens))


def checked(tokens: Iterable[int]) -> list[int]:
    numbers = list(tokens)
    for token in numbers:
        if not 0 <= token < 2**32:
            raise DataError(f"{token} is not a token")
    return numbers
