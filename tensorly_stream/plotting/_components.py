"""Plots of a decomposition's components."""

from __future__ import annotations

import calendar
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from tensorly.cp_tensor import CPTensor

from tensorly_stream._core.backend import from_cp
from tensorly_stream._core.checks import check_int
from tensorly_stream._core.estimator import Estimator, leading_rows
from tensorly_stream._inputs.durations import DAY, MONTH
from tensorly_stream.continuous import seasons
from tensorly_stream.continuous.estimator import ContinuousCP
from tensorly_stream.models.algebra import normalize
from tensorly_stream.plotting._drawing import (
    PERIODS,
    PLAIN,
    add_legend,
    as_periods,
    as_text,
    draw_course,
    format_time_axis,
    new_axes,
    pyplot,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HEAVIEST = 5
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def plot_components(
    model: Any, components: int | Sequence[int] | None = None, *, top: int = 6, ax: Any = None
) -> np.ndarray:
    """Draw each component as a row of panels: its leading labels in every mode, and its course in time.

    Parameters
    ----------
    model : estimator, CPTensor or (weights, factors)
        A fitted model, or a result of ``to_frames`` or ``sparse_parafac``.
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
        ax = pyplot().subplots(*grid, figsize=size, layout="constrained")[1]
    if np.size(ax) != np.prod(grid):
        raise ValueError(f"ax must hold an Axes for each component and mode, as from plt.subplots{grid}.")
    axes = np.reshape(ax, grid)
    for row, (component, weight) in zip(axes, weights.items(), strict=True):
        for panel, frame in zip(row, frames, strict=True):
            if frame.index.name == PERIODS or isinstance(frame.index, pd.DatetimeIndex):
                draw_course(panel, frame[component], color=f"C{component}")
                format_time_axis(panel, frame.index, ticks=4)
            else:
                _draw_bars(panel, frame[component], top, f"C{component}")
            panel.spines[["top", "right"]].set_visible(False)
            panel.tick_params(labelsize="small")
        row[0].set_ylabel(f"component {component}\nweight {weight:.4g}")
    for panel, frame in zip(axes[0], frames, strict=True):
        panel.set_title(as_text(frame.index.name), **PLAIN)
    return axes


def plot_activity(
    model: Any, components: int | Sequence[int] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw how strong components are along the last mode, which for `ContinuousCP` is the window.

    Parameters
    ----------
    model : estimator, CPTensor or (weights, factors)
        A fitted model, or a result of ``to_frames`` or ``sparse_parafac``.
    components : int or sequence of int, optional
        Positions in the factors. By default the five heaviest.
    ax : Axes, optional

    Returns
    -------
    Axes
        With a line for each component, named in the legend by its leading label in each other mode.
    """
    weights, (*frames, course) = _frames(model, components)
    ax = ax or new_axes()
    for component, style in _lines(weights, frames):
        draw_course(ax, weights[component] * course[component], **style)
    format_time_axis(ax, course.index, ticks=8)
    ax.set_xlabel(as_text(course.index.name), **PLAIN)
    ax.set_ylabel("activity (weight x loading)")
    add_legend(ax, "component")
    return ax


def plot_seasons(
    model: ContinuousCP, components: int | Sequence[int] | None = None, *, ax: Any = None
) -> np.ndarray:
    """Draw when each component's cells are usually busy, over each cycle of the season, such as the day and the week.

    Parameters
    ----------
    model : ContinuousCP
    components : int or sequence of int, optional
        Positions in the factors. By default the five heaviest.
    ax : sequence of Axes, optional
        One for each cycle, the shortest first.

    Returns
    -------
    ndarray of Axes
    """
    if not isinstance(model, ContinuousCP):
        raise TypeError(f"Only a ContinuousCP learns a season, not a {type(model).__name__}.")
    with model._lock:
        weights, (*frames, _) = _frames(model, components)
        stream = model._fitted()
        profiles = seasons.profiles(stream)
        timeline = stream.intake.timeline
    if not profiles:
        raise ValueError(
            "This model has no season. Give it one with season=..., which must be longer than period."
        )
    if ax is None:
        options = {"width_ratios": range(1, len(profiles) + 1), "figsize": (11, 3.5), "layout": "constrained"}
        ax = pyplot().subplots(1, len(profiles), **options)[1]
    if np.size(ax) != len(profiles):
        raise ValueError(f"ax must hold an Axes for each cycle, as from plt.subplots(1, {len(profiles)}).")
    axes = np.reshape(ax, -1)
    for panel, (places, traffic), n_periods in zip(
        axes, profiles, stream.feeder.watching().cycles, strict=False
    ):
        length = _format_cycle_axis(panel, n_periods * timeline.period, timeline.numeric)
        for component, style in _lines(weights, frames):
            draw_course(panel, pd.Series(traffic[:, component], places * length), **style)
        panel.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("usual traffic over its mean")
    add_legend(axes[-1], "component")
    return axes


def _labelled(model: Any) -> tuple[np.ndarray, list[pd.DataFrame]]:
    """Return the weights, and the factors as tables with columns of unit norm."""
    if isinstance(model, Estimator):
        return model.to_frames()
    if not (isinstance(model, CPTensor | tuple | list) and len(model) == 2):
        raise TypeError(
            f"Pass a fitted estimator, a CPTensor or (weights, factors), not a {type(model).__name__}."
        )
    weights, given = model
    weights, factors = from_cp((weights, [f.to_numpy() if isinstance(f, pd.DataFrame) else f for f in given]))
    scales, factors = normalize(factors)
    frames = [pd.DataFrame(factor).rename_axis(f"mode {mode}") for mode, factor in enumerate(factors)]
    for frame, original in zip(frames, given, strict=True):
        if isinstance(original, pd.DataFrame):
            frame.index = original.index
            frame.attrs = original.attrs
    return weights * scales, frames


def _frames(model: Any, components: Any) -> tuple[pd.Series, list[pd.DataFrame]]:
    """Return the chosen components' weights, and factors whose leading loadings are positive."""
    weights, frames = _labelled(model)
    attrs = frames[-1].attrs
    if components is None:
        components = np.argsort(-np.abs(weights), kind="stable")[:_HEAVIEST]
    chosen = [check_int(c, "components", 0) for c in dict.fromkeys(np.atleast_1d(components).tolist())]
    if not chosen or max(chosen) >= len(weights):
        raise ValueError(f"components must list positions from 0 to {len(weights) - 1}, not {chosen}.")
    frames = [frame[chosen] for frame in frames]
    last = frames[-1].index
    if isinstance(last, pd.PeriodIndex):
        frames[-1].index = last.to_timestamp()
    elif last.inferred_type == "date":
        frames[-1].index = pd.DatetimeIndex(last)
    if attrs.get("is_window"):
        frames[-1].index = as_periods(last, attrs).rename(PERIODS)
    for mode, frame in enumerate(frames[:-1]):
        signs = np.where(frame.max() < -frame.min(), -1.0, 1.0)
        frames[mode] = frame * signs
        frames[-1] = frames[-1] * signs
    return pd.Series(weights[chosen], chosen), frames


def _lines(weights: pd.Series, frames: list[pd.DataFrame]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each component and the style of its line, which is named by its leading label in each mode."""
    for place, component in enumerate(weights.index):
        leading = [
            frame.index[row] for frame in frames for row in leading_rows(frame[component].to_numpy(), 1)
        ]
        # As in plot_components, the colour follows the position; there are ten, so dashes tell twins apart.
        twins = int((weights.index[:place] % 10 == component % 10).sum())
        style = {"color": f"C{component}", "linestyle": ("-", "--", ":", "-.")[twins % 4]}
        yield component, style | {"label": f"{component}: {', '.join(map(as_text, leading))}"}


def _draw_bars(ax: Axes, loadings: pd.Series, top: int, color: str) -> None:
    leading = loadings.iloc[leading_rows(loadings.to_numpy(), top)]
    ax.barh(range(len(leading)), leading.to_numpy(), color=color)
    ax.set_yticks(range(len(leading)), [as_text(label) for label in leading.index], **PLAIN)
    ax.set(ylim=(top - 0.4, -0.6), xlim=(1.05 * leading.to_numpy().min(initial=0), 1.02))


def _format_cycle_axis(ax: Axes, length: float, is_numeric: bool) -> float:
    """Label an axis that spans a cycle, and return its length in the axis' unit."""
    if is_numeric:
        name = "time in the cycle"
    elif round(length / DAY, 6) == 7:
        name = "day of the week"
        length = 7
        ax.set_xticks(range(8), [""] * 8)
        ax.set_xticks(np.arange(7) + 0.5, _WEEKDAYS, minor=True)
        ax.tick_params(axis="x", which="minor", length=0)
    elif round(length / MONTH, 6) == 12:
        name = "month"
        length = 12
        ax.set_xticks(range(13), [""] * 13)
        ax.set_xticks(np.arange(12) + 0.5, calendar.month_abbr[1:], minor=True)
        ax.tick_params(axis="x", which="minor", length=0)
    elif round(length / DAY, 6) == 1:
        name = "time of day"
        length = 24
        ax.set_xticks(range(0, 25, 6), [f"{hour:02}:00" for hour in range(0, 25, 6)])
    elif length > DAY:
        name = "days in the cycle"
        length = length / DAY
    else:
        name = "hours in the cycle"
        length = 24 * length / DAY
    ax.set(xlabel=name, xlim=(0, length))
    return length
