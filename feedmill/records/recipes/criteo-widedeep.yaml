# Criteo's Kaggle set, for RecSDK's Wide&Deep model.
fit_on: all
reserve_unknown: false
buckets_in: dense_feature
rows_per_file: 4600000
columns:
  label: {role: label, values: {"0": 0, "1": 1}}
  I1: &count {role: dense, buckets: 1000, tolerant_edges: true}
  I2: *count
  I3: *count
  I4: *count
  I5: *count
  I6: *count
  I7: *count
  I8: *count
  I9: *count
  I10: *count
  I11: *count
  I12: *count
  I13: *count
  C1: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 1462}
  C2: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 585}
  C3: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 10131228}
  C4: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 2202609}
  C5: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 307}
  C6: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 25}
  C7: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 12519}
  C8: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 635}
  C9: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 5}
  C10: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 93147}
  C11: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 5685}
  C12: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 8351594}
  C13: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 3196}
  C14: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 29}
  C15: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 14994}
  C16: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 5461307}
  C17: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 12}
  C18: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 5654}
  C19: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 2174}
  C20: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 5}
  C21: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 7046548}
  C22: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 19}
  C23: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 17}
  C24: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 286182}
  C25: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 106}
  C26: {role: categorical, missing: ["-1"], missing_last: true, slot_size: 142573}
