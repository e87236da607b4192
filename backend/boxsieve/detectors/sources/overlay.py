"""The flags, laid over what a file says. A fact comes from its flag, else from `--preprocess`, else from the file."""

from dataclasses import fields

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.options import PRESETS, Options, flag_of
from boxsieve.detectors.sources.source import Source

# A preset states all of these, so that nothing of the file's own recipe shows through.
_RECIPE = (
    *("resize", "short_edge", "long_edge", "rounding", "pad_value", "pads_with_zeros"),
    *("channel_order", "pixel_range", "mean", "std"),
)


def overlay(source: Source, options: Options) -> Source:
    if options.preprocess is not None:
        if options.preprocess not in PRESETS:
            raise BoxsieveError(f"--preprocess: expected one of {', '.join(PRESETS)}, got {options.preprocess!r}")
        preset = PRESETS[options.preprocess]
        if preset["resize"] != source.resize:  # how far the file's framework pads holds only for its own geometry
            source = source.taking("", stride=None)
        source = source.taking(f"--preprocess {options.preprocess}", **{name: preset.get(name) for name in _RECIPE})
    if options.num_classes not in (None, len(source.class_names or ())):
        source = source.taking("", class_names=None)  # the file is wrong about itself

    result = source
    for name in (each.name for each in fields(options)):
        if (value := getattr(options, name)) is not None:
            result = result.taking(flag_of(name), **{name: value})
    if options.pixel_range is None and _are_fractions(*(options.mean or ()), *(options.std or ())):
        result = result.taking("--mean" if options.mean else "--std", pixel_range=1)
    _check_units(source, result)
    for name, refusal in result.obstacles.items():
        if getattr(result, name) is None:
            raise BoxsieveError(refusal)
    return result


def _are_fractions(*values: float) -> bool:
    """Such a mean or deviation is for pixels of 0 to 1. Zeros and ones would suit any range."""
    return all(abs(each) <= 1 for each in values) and any(each % 1 for each in values)


def _check_units(before: Source, after: Source) -> None:
    """A mean and a deviation hold only for the range that they were stated with."""
    if before.pixel_range == after.pixel_range:
        return
    for name, neutral in (("mean", 0), ("std", 1)):
        if not after.is_told(name) and any(each != neutral for each in getattr(after, name) or ()):
            stated = f"0 to {before.pixel_range:g}" if before.pixel_range else "an unknown range"
            raise BoxsieveError(
                f"the {name} of {before.origins[name]} is for pixels of {stated}, "
                f"not 0 to {after.pixel_range:g}: give --pixel-range, --mean and --std together"
            )
