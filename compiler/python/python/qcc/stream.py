"""Runs that keep a model's state."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike, NDArray

from . import _native
from .arrays import in_order


class Stream:
    """One run after another of a model with state. `Model.stream` makes one."""

    def __init__(self, stream: _native.Stream) -> None:
        self._stream = stream
        self.input_names = stream.input_names
        self.output_names = stream.output_names

    def run(self, /, *inputs: ArrayLike | Mapping[str, ArrayLike], **named: ArrayLike) -> dict[str, NDArray[Any]]:
        """Like `Model.run`, with only what is new. A run that fails leaves the stream as it was."""
        return self._stream.run(in_order(self.input_names, inputs, named))

    def reset(self) -> None:
        """Forgets all earlier runs."""
        self._stream.reset()

    def copy(self) -> "Stream":
        """A stream that goes on from where this one is."""
        return Stream(self._stream.copy())

    __copy__ = copy

    def __deepcopy__(self, _copied: object) -> "Stream":
        return self.copy()

    @property
    def state(self) -> dict[str, NDArray[Any]]:
        """What the next run starts from, by the names of the model's inputs. It is empty before the first run."""
        return dict(self._stream.state())

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        if state:
            self._stream.set_state(list(state.items()))
        else:
            self.reset()
