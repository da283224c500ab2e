"""What the widgets share."""

from collections.abc import Collection
from typing import Any


class WithPicture:
    """Gives a widget a static form, which is what exported and saved notebooks show."""

    def _picture(self) -> dict[str, str]:
        raise NotImplementedError

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        bundle: dict[str, Any] = super()._repr_mimebundle_(**options) or {}  # type: ignore[misc]
        return bundle | self._picture()


def gauge_points(values: Collection[float], slots: int) -> str:
    """An SVG polygon, 300 by 100, that fills from the left."""
    if not values:
        return ""
    top, step = max(values) or 1, 300 / slots
    points = (
        f"{x * step:.0f},{100 - 96 * value / top:.0f}"
        for index, value in enumerate(values)
        for x in (index, index + 1)
    )
    return f"0,100 {' '.join(points)} {len(values) * step:.0f},100"
