columns:
  city: categorical
  device: categorical
  interests: {role: multi, length: 2}
  price: {role: dense, missing: [NA], shift: 1, log: true}
  clicked: {role: label, values: {no: 0, yes: 1}}
