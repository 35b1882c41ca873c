"""The census recipe with pandas and a plain `tf.train.Example` loop: `python pandas_peer.py TRAIN TEST OUT`."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf

from feedmill.records.recipe import load_recipe

if __name__ == "__main__":
    recipe, output = load_recipe("census"), Path(sys.argv[3])
    options = {"names": list(recipe.columns), "skipinitialspace": True, "keep_default_na": False}
    tables = [pd.read_csv(path, **options) for path in sys.argv[1:3]]
    rows = pd.concat(tables)
    codes = np.column_stack([pd.factorize(rows[name])[0] for name in recipe.features["sparse_feature"]])
    sizes = codes.max(axis=0) + 1
    sparse, dense = codes + np.cumsum(sizes) - sizes, rows[recipe.features["dense_feature"]].to_numpy(np.float32)
    labels = np.column_stack([rows[name].map(recipe.columns[name].values) for name in recipe.features["label"]])

    output.mkdir()
    for split, numbers in {"train": range(len(tables[0])), "test": range(len(tables[0]), len(rows))}.items():
        with tf.io.TFRecordWriter(str(output / split)) as writer:
            for row in numbers:
                features = {
                    "dense_feature": tf.train.Feature(float_list=tf.train.FloatList(value=dense[row])),
                    "label": tf.train.Feature(int64_list=tf.train.Int64List(value=labels[row])),
                    "sparse_feature": tf.train.Feature(int64_list=tf.train.Int64List(value=sparse[row])),
                }
                example = tf.train.Example(features=tf.train.Features(feature=features))
                writer.write(example.SerializeToString(deterministic=True))
