"""Tables to feature maps and TFRecords: the job `records`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedmill.records.feature_map import FeatureMap
    from feedmill.records.transform import Transform


def load_dataset(output: str, split: str = "train") -> Any:
    """A `tf.data.Dataset` of the split's rows, in order, each a dict of its features."""
    from feedmill.records.loader import load

    return load(output, split)


def load_feature_map(path: str) -> "FeatureMap":
    """The feature map in an output folder, or in its own file."""
    from feedmill.records.feature_map import FeatureMap, locate

    return FeatureMap.read(locate(path))


def load_transform(output: str) -> "Transform":
    """For serving: a callable from a table of raw cells to the features that the output's records have for them."""
    from feedmill.records.transform import Transform

    return Transform(output)
