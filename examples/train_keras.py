"""Train a small model on an output of `feedmill records`, and print each label's AUC on the test split.

python examples/train_keras.py OUTPUT
"""

import json
import sys
from pathlib import Path

import keras

from feedmill.records import load_dataset


def main(output: str) -> None:
    keras.utils.set_random_seed(0)
    keras.config.disable_interactive_logging()
    manifest = json.loads(Path(output, "records.manifest.json").read_text())
    features = manifest["features"]
    train, test = (load_dataset(output, split).batch(256).cache() for split in ("train", "test"))

    normalize = keras.layers.Normalization()
    normalize.adapt(train.map(lambda rows: rows["dense_feature"]))
    dense = keras.Input([features["dense_feature"]["width"]])
    sparse = keras.Input([features["sparse_feature"]["width"]], dtype="int64")
    embedded = keras.layers.Flatten()(keras.layers.Embedding(manifest["feature_map"]["table_size"], 4)(sparse))
    hidden = keras.layers.Dense(64, "relu")(keras.layers.Concatenate()([normalize(dense), embedded]))
    model = keras.Model([dense, sparse], keras.layers.Dense(features["label"]["width"], "sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    pairs = train.map(lambda rows: ((rows["dense_feature"], rows["sparse_feature"]), rows["label"]))
    model.fit(pairs.repeat(), steps_per_epoch=800, shuffle=False, verbose=0)

    rows = next(test.unbatch().batch(2**20).as_numpy_iterator())
    predicted = model((rows["dense_feature"], rows["sparse_feature"]))
    for place, name in enumerate(features["label"]["columns"]):
        print(f"{name}: AUC {keras.metrics.AUC()(rows['label'][:, place], predicted[:, place]):.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
