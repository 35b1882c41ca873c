# The rows are made up.
recipe: examples/clicks/recipe.yaml
train: examples/clicks/train.csv
test: examples/clicks/test.csv
output: out/clicks
