"""Three nights of a ranker, on made-up logs in which users click the items of a genre that they have just seen.

On the second night the logs gain the column `position`. On the third the histories are empty, and the gate stops it.

python examples/ranker/three_nights.py FOLDER
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd

from feedmill.records import load_dataset, load_transform

ITEMS, GENRES, ROWS = 120, 12, 20_000
PLAN = """\
output: prepared
jobs:
  clicks:
    job: records
    config: {recipe: recipe.yaml, train: "logs/train-*.csv", valid: "logs/valid-{date}.csv"}
"""
NEW_COLUMN = "  position: {role: categorical, optional: true}\n"


def make_logs(rng: np.random.Generator, night: int, rows: int) -> pd.DataFrame:
    item, position = rng.integers(ITEMS, size=rows), rng.integers(4, size=rows)
    histories = [rng.integers(ITEMS, size=size) for size in rng.integers(2, 12, rows)]
    is_familiar = np.array([each % GENRES in seen[-8:] % GENRES for each, seen in zip(item, histories, strict=True)])
    logs = {
        "user": rng.integers(2**62, size=rows),
        "item": item,
        "history": ["|".join(map(str, seen)) if night != 3 else "" for seen in histories],
        "price": rng.lognormal(3, 1, rows).round(2) + 0.01,
        "clicked": (rng.random(rows) < np.where(is_familiar, 0.9, 0.1) * (1 - position / 6)).astype(int),
    }
    return pd.DataFrame(logs | ({"position": position} if night > 1 else {}))


def build_model(output: str) -> keras.Model:
    """The item asks its history for what is like it. Both are embedded by one table, in which id 0 is padding."""
    transform, layers = load_transform(output), keras.layers
    features = {name: each for name, each in transform.features.items() if name not in ("user", "clicked")}
    inputs = {name: keras.Input(each.shape, dtype=each.dtype, name=name) for name, each in features.items()}
    start = keras.initializers.RandomNormal(stddev=0.3)  # large enough for an item to notice itself in a history
    tables = {table: layers.Embedding(size, 32, start) for table, size in transform.table_sizes.items()}
    embedded = {name: tables[each.table](inputs[name]) for name, each in features.items() if each.table}
    item, history = embedded.pop("item")[:, None], embedded.pop("history")
    seen = layers.Attention()([item, history], mask=[None, keras.ops.not_equal(inputs["history"], 0)])
    likeness = keras.ops.sum(item * seen, axis=-1)
    joined = layers.Concatenate()([likeness, inputs["price"][:, None], *embedded.values()])
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(joined))
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    return model


def train(output: str) -> tuple[keras.Model, float]:
    model = build_model(output)

    def batches(split: str):
        rows = load_dataset(output, split).batch(256)
        return rows.map(lambda row: ({name: row[name] for name in model.input}, row["clicked"])).cache()

    model.fit(batches("train").repeat(), steps_per_epoch=1500, shuffle=False, verbose=0)
    return model, model.evaluate(batches("valid"), return_dict=True, verbose=0)["auc"]


def main(folder: Path) -> None:
    keras.utils.set_random_seed(0)
    rng, latest = np.random.default_rng(0), str(folder / "prepared/clicks/latest")
    (folder / "logs").mkdir(parents=True)
    (folder / "plan.yaml").write_text(PLAN)
    recipe = Path(shutil.copy(Path(__file__).with_name("recipe.yaml"), folder))
    for night in (1, 2, 3):
        date = f"2026-03-0{night}"
        for split, rows in (("train", ROWS), ("valid", ROWS // 4)):
            make_logs(rng, night, rows).to_csv(folder / f"logs/{split}-{date}.csv", index=False)
        if night == 2:
            recipe.write_text(recipe.read_text() + NEW_COLUMN)
        command = [sys.executable, "-m", "feedmill", "nightly", "plan.yaml", "--date", date]
        if status := subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=False).returncode:
            print(f"{date}: stopped with status {status}; latest is {json.loads(Path(latest).read_text())['date']}")
        else:
            model, auc = train(latest)
            print(f"{date}: AUC {auc:.3f} from {', '.join(sorted(model.input))}")

    # Serving: raw cells without a label go through the same transform. Items 5 and 17 are of one genre.
    request = pd.DataFrame({"user": 1, "item": [17, 18], "history": "3|5", "price": 20.0, "position": 0})
    features = load_transform(latest)(request)
    familiar, other = model({name: features[name] for name in model.input}).numpy().ravel()
    print(f"Chance of a click: {familiar:.2f} in a genre just seen, {other:.2f} in another")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
