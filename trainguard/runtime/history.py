"""The course of a run, in bounded memory."""

CAPACITY = 1024

Point = tuple[int, float, float | None]
"""Step, loss and gradient norm."""


class History:
    """Evenly spaced steps. When it is full, every other point goes and the spacing doubles."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._seen, self._every = 0, 1

    def add(self, point: Point) -> None:
        if self._seen % self._every == 0:
            self.points.append(point)
            if len(self.points) > CAPACITY:
                del self.points[1::2]
                self._every *= 2
        self._seen += 1
