layout: columns
columns:
  user: passthrough
  item: {role: categorical, key: integer}
  history: {role: multi, table: item, length: 8, keep: last}
  price: {role: dense, log: true, standardize: true}
  clicked: label
