"""The course of a run, in bounded memory."""

from trainguard.report_data import Point

CAPACITY = 1024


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
