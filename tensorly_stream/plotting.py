"""Plots of components and of anomaly scores. They need matplotlib, which the extra ``plot`` installs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import check_int
from tensorly_stream._core.estimator import Estimator, leading_rows
from tensorly_stream._inputs.columns import as_column
from tensorly_stream._inputs.tables import Table, is_table
from tensorly_stream._inputs.values import as_numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["plot_activity", "plot_components", "plot_scores"]

# Labels are the user's text: "$5 to $10" is not a formula.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_HEAVIEST = 5


def plot_components(
    model: Estimator, components: int | Sequence[int] | None = None, *, top: int = 6, ax: Any = None
) -> np.ndarray:
    """Draw each component as a row of panels: its leading labels in every mode, and its course in time.

    Parameters
    ----------
    model : ContinuousCP or IncrementalParafac
    components : int or sequence of int, optional
        Positions in the factors. By default the five heaviest.
    top : int, default 6
        The most labels to show in one panel.
    ax : array of Axes, optional
        One for each component and mode, as from ``plt.subplots(n_components, n_modes)``.

    Returns
    -------
    ndarray of Axes, of shape (n_components, n_modes)
    """
    top = check_int(top, "top")
    weights, frames = _frames(model, components)
    grid = (len(weights), len(frames))
    if ax is None:
        size = (3.0 * grid[1], 0.5 + (0.5 + 0.17 * top) * grid[0])
        ax = _pyplot().subplots(*grid, figsize=size, layout="constrained")[1]
    if np.size(ax) != np.prod(grid):
        raise ValueError(f"ax must hold an Axes for each component and mode, as from plt.subplots{grid}.")
    axes = np.reshape(ax, grid)
    for row, (component, weight) in zip(axes, weights.items(), strict=True):
        for panel, frame in zip(row, frames, strict=True):
            is_window = model._ends_with_window and frame is frames[-1]
            if is_window or isinstance(frame.index, pd.DatetimeIndex):
                _draw_course(panel, frame[component], color=f"C{component}")
                _format_time_axis(panel, frame.index, ticks=4)
            else:
                _draw_bars(panel, frame[component], top, f"C{component}")
            panel.spines[["top", "right"]].set_visible(False)
            panel.tick_params(labelsize="small")
        row[0].set_ylabel(f"component {component}\nweight {weight:.4g}")
    for panel, frame in zip(axes[0], frames, strict=True):
        panel.set_title(_text(frame.index.name), **_PLAIN)
    return axes


def plot_activity(
    model: Estimator, components: int | Sequence[int] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw how strong components are along the last mode, which for `ContinuousCP` is the window.

    Parameters
    ----------
    model : ContinuousCP or IncrementalParafac
    components : int or sequence of int, optional
        Positions in the factors. By default the five heaviest.
    ax : Axes, optional

    Returns
    -------
    Axes
        With a line for each component, named in the legend by its leading label in each other mode.
    """
    weights, (*frames, course) = _frames(model, components)
    ax = ax or _new_axes()
    for place, (component, weight) in enumerate(weights.items()):
        leading = [
            frame.index[row] for frame in frames for row in leading_rows(frame[component].to_numpy(), 1)
        ]
        name = f"{component}: {', '.join(map(_text, leading))}"
        # As in plot_components, the colour follows the position; there are ten, so dashes tell twins apart.
        twins = int((weights.index[:place] % 10 == weights.index[place] % 10).sum())
        style = ("-", "--", ":", "-.")[twins % 4]
        _draw_course(ax, weight * course[component], color=f"C{component}", linestyle=style, label=name)
    _format_time_axis(ax, course.index, ticks=8)
    ax.set_xlabel(_text(course.index.name), **_PLAIN)
    ax.set_ylabel("activity (weight x loading)")
    legend = ax.legend(title="component", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set(**_PLAIN)
    return ax


def plot_scores(times: Any, scores: Any, labels: Any = None, *, top: int = 5, ax: Axes | None = None) -> Axes:
    """Draw anomaly scores over time, and mark the peaks.

    Parameters
    ----------
    times : sequence of datetimes, ISO 8601 text or numbers
    scores : sequence of float
        One for each time, as from ``partial_fit_score``. NaN is left out.
    labels : sequence or table, optional
        What to write at a peak: a label for each time, or a table such as ``events[model.modes]``.
    top : int, default 5
        How many peaks to mark. Of those close in time, only the highest is marked.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    top = check_int(top, "top", 0)
    x, y = _times(times), np.asarray(scores, np.float64)
    table = None if labels is None else Table(labels if is_table(labels) else {"labels": labels})
    if y.shape != x.shape or (table is not None and table.n_rows != len(x)):
        raise ValueError(f"There are {len(x):,} times; pass as many scores and labels, in the same order.")
    ax = ax or _new_axes()
    ax.plot(x, y, ".", markersize=3, alpha=0.5, rasterized=True)
    for row, place in _peaks(x, y, top):
        ax.plot(x[[row]], y[[row]], "o", color="C3", markersize=5)
        if table is not None:
            name = "\n".join(_text(table.column(name).items(np.array([row]))[0]) for name in table.names)
            side = "left" if place < 0.05 else "right" if place > 0.95 else "center"
            point: Any = (x[row], y[row])
            ax.annotate(name, point, (0, 5), textcoords="offset points", ha=side, fontsize="small", **_PLAIN)
    if table is not None:
        low, high = ax.get_ylim()
        ax.set_ylim(low, high + 0.06 * len(table.names) * (high - low))
    _format_time_axis(ax, x, ticks=12)
    ax.set(xlabel="time", ylabel="anomaly score")
    return ax


def _pyplot() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Plots need matplotlib: pip install matplotlib") from error
    return plt


def _new_axes() -> Axes:
    ax = _pyplot().subplots(figsize=(9, 4), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _frames(model: Estimator, components: Any) -> tuple[pd.Series, list[pd.DataFrame]]:
    """Return the chosen components' weights, and factors whose leading loadings are positive."""
    if not isinstance(model, Estimator):
        raise TypeError(f"Pass the fitted estimator, which knows the labels, not a {type(model).__name__}.")
    weights, frames = model.to_frames()
    if components is None:
        components = np.argsort(-weights, kind="stable")[:_HEAVIEST]
    chosen = [check_int(c, "components", 0) for c in dict.fromkeys(np.atleast_1d(components).tolist())]
    if not chosen or max(chosen) >= len(weights):
        raise ValueError(f"components must list positions from 0 to {len(weights) - 1}, not {chosen}.")
    frames = [frame[chosen] for frame in frames]
    last = frames[-1].index
    if isinstance(last, pd.PeriodIndex):
        frames[-1].index = last.to_timestamp()
    elif last.inferred_type == "date":
        frames[-1].index = pd.DatetimeIndex(last)
    if model._ends_with_window:
        frames[-1] = frames[-1].rename_axis("end of period")
    for mode, frame in enumerate(frames[:-1]):
        signs = np.where(frame.max() < -frame.min(), -1.0, 1.0)
        frames[mode], frames[-1] = frame * signs, frames[-1] * signs
    return pd.Series(weights[chosen], chosen), frames


def _text(label: Any) -> str:
    text = " ".join(str(label).removesuffix(" 00:00:00").split())
    # The end of a long name is often what tells it from its neighbours.
    return text if len(text) <= 28 else f"{text[:17]}…{text[-10:]}"


def _draw_bars(ax: Axes, loadings: pd.Series, top: int, color: str) -> None:
    leading = loadings.iloc[leading_rows(loadings.to_numpy(), top)]
    ax.barh(range(len(leading)), leading.to_numpy(), color=color)
    ax.set_yticks(range(len(leading)), [_text(label) for label in leading.index], **_PLAIN)
    ax.set(ylim=(top - 0.4, -0.6), xlim=(1.05 * leading.to_numpy().min(initial=0), 1.02))


def _is_scale(index: pd.Index) -> bool:
    return index.dtype.kind in "Miuf"


def _draw_course(ax: Axes, course: pd.Series, **style: Any) -> None:
    if _is_scale(course.index):
        course = course.sort_index()
    x = _times(course.index) if _is_scale(course.index) else np.arange(len(course))
    ax.plot(x, course.to_numpy(), marker="o" if len(x) <= 40 else "", markersize=3, **style)
    ax.update_datalim([(0, 0)], updatex=False)
    ax.autoscale_view()


def _format_time_axis(ax: Axes, index: pd.Index, ticks: int) -> None:
    from matplotlib import dates

    if index.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=2, maxticks=ticks + 1)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        ax.xaxis.get_offset_text().set_fontsize("small")
    elif not _is_scale(index):
        rows = range(0, len(index), len(index) // ticks + 1)
        ax.set_xticks(rows, [_text(index[row]) for row in rows], rotation=30, ha="right", **_PLAIN)


def _times(times: Any) -> pd.Index:
    """Return numbers, or datetimes as the clocks of their zone showed them."""
    column = as_column(times)
    array = as_numbers(column.array())
    if array.dtype.kind in "iuf":
        return pd.Index(array)
    moments = pd.DatetimeIndex(pd.to_datetime(array, format="ISO8601", utc=True))
    return moments.tz_convert(column.zone or "UTC").tz_localize(None)


def _peaks(x: pd.Index, y: np.ndarray, top: int) -> list[tuple[int, float]]:
    """Return the rows of the highest scores that stand apart, and their places from 0 to 1 in time."""
    rows = np.flatnonzero(np.isfinite(y) & x.notna())
    places = x.to_numpy()[rows].astype(np.float64)
    if len(rows):
        places = (places - places.min()) / (np.ptp(places) or 1)
    peaks: list[tuple[int, float]] = []
    while len(rows) and len(peaks) < top:
        best = y[rows].argmax()
        peaks.append((int(rows[best]), places[best]))
        apart = np.abs(places - places[best]) > 0.06
        rows, places = rows[apart], places[apart]
    return peaks
