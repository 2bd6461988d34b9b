"""What a run says at its start: its expected duration, and the settings that suit its data and device."""

from fractions import Fraction
from statistics import median

from allaprima.engine.settings import Settings

FAST_PRESET = "fast"
MAX_SMALL_IMAGE_COUNT = 5000
CPU_SIZE, CPU_WIDTH = 64, 1 / 16  # the width of a model without a `demo` preset
MAX_CPU_COST_RATIO = 4  # of a run's (size × width)² to the suggested one
WARMUP_STEP_COUNT = 2  # the first step compiles and autotunes, and the second captures the CUDA graphs
MIN_TIMING_COUNT, MIN_TIMED_SECONDS = 3, 3.0
TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


class DurationEstimator:
    """Estimates the remaining time of a run once, from its first steady steps."""

    def __init__(self, settings: Settings, first_step: int) -> None:
        self.settings, self.first_timed_step = settings, first_step + WARMUP_STEP_COUNT
        self.step_times: list[float] = []
        self.timed_seconds, self.is_reported = 0.0, False

    def add_timing(self, steps: range, seconds_per_step: float) -> str | None:
        """Record the mean time of `steps`. Return the message to print when the timings first suffice."""
        remaining_count = self.settings.steps - steps[-1]
        if self.is_reported or steps[0] < self.first_timed_step or not remaining_count:
            return None
        self.step_times.append(seconds_per_step)
        self.timed_seconds += seconds_per_step * len(steps)
        if len(self.step_times) < MIN_TIMING_COUNT or self.timed_seconds < MIN_TIMED_SECONDS:
            return None
        self.is_reported = True
        seconds = median(self.step_times)  # unaffected by a branch that is first compiled in a later step
        return (
            f"Expected duration: {format_duration(seconds * remaining_count)} until step {self.settings.steps:,}, "
            f"at {seconds:.3g} s per step{', plus the evaluations' if self.settings.evaluate_every else ''}."
        )


def format_duration(seconds: float) -> str:
    """Return the duration in the largest unit of which it has at least two."""
    unit, length = next((row for row in TIME_UNITS if seconds >= 2 * row[1]), TIME_UNITS[-1])
    count = seconds / length
    return f"{count:.1f} {unit}" if count < 10 else f"{count:,.0f} {unit}"


def suggest_settings(settings: Settings, image_count: int, device_type: str) -> str | None:
    """Return a message with the flags that suit a small data set or a CPU, or None if the run needs none."""
    if settings.data is None:  # the demo
        return None
    is_small, is_cpu = image_count <= MAX_SMALL_IMAGE_COUNT, device_type == "cpu"
    flags = []
    if (is_small or is_cpu) and FAST_PRESET in settings.PRESETS and not _uses_preset(settings, FAST_PRESET):
        flags.append(f"--preset {FAST_PRESET}")
    mentions_data = is_small and bool(flags)
    if is_cpu:
        flags += _suggest_cpu_flags(settings)
    if not flags:
        return None
    conditions = [f"with {image_count:,} training images"] * mentions_data + ["on a CPU"] * is_cpu
    return f"Note: {' '.join(conditions)}, {' '.join(flags)} gives results sooner. Changing them needs another --out."


def _uses_preset(settings: Settings, name: str) -> bool:
    """Return whether most of the preset's training values are in effect. Runs store values, not a preset's name."""
    defaults = {key: field.default for key, field in type(settings).model_fields.items()}
    ignored = settings.MUTABLE_ON_RESUME | {"size", "width", "batch"}
    values = {key: x for key, x in settings.PRESETS[name].items() if key not in ignored and x != defaults[key]}
    matches = [getattr(settings, key) == value for key, value in (values or settings.PRESETS[name]).items()]
    return 2 * sum(matches) > len(matches)


def _suggest_cpu_flags(settings: Settings) -> list[str]:
    size = min(settings.size, max(CPU_SIZE, settings.MIN_SIZE))
    demo_width = settings.PRESETS.get("demo", {}).get("width", CPU_WIDTH)
    width = settings.width if settings.init else min(settings.width, demo_width)  # `init` requires its source's width
    if (settings.size * settings.width / (size * width)) ** 2 <= MAX_CPU_COST_RATIO:
        return []
    return [f"--size {size}", f"--width {Fraction(width).limit_denominator(1000)}"]
