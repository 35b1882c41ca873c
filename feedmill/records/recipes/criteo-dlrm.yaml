# Criteo Terabyte click logs, for RecSDK's DLRM and DCNv2 models. The trainers take the log themselves.
fit_on: all
reserve_unknown: false
rows_per_record: 1024
rows_per_file: 5000000
columns:
  label: {role: label, values: {"0": 0, "1": 1}}
  I1: &count {role: dense, shift: 1}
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
  C1: {role: categorical, key: hex, modulo: 40000000, slot_size: 39884407}
  C2: {role: categorical, key: hex, modulo: 40000000, slot_size: 39043}
  C3: {role: categorical, key: hex, modulo: 40000000, slot_size: 17289}
  C4: {role: categorical, key: hex, modulo: 40000000, slot_size: 7420}
  C5: {role: categorical, key: hex, modulo: 40000000, slot_size: 20263}
  C6: {role: categorical, key: hex, modulo: 40000000, slot_size: 3}
  C7: {role: categorical, key: hex, modulo: 40000000, slot_size: 7120}
  C8: {role: categorical, key: hex, modulo: 40000000, slot_size: 1543}
  C9: {role: categorical, key: hex, modulo: 40000000, slot_size: 63}
  C10: {role: categorical, key: hex, modulo: 40000000, slot_size: 38532952}
  C11: {role: categorical, key: hex, modulo: 40000000, slot_size: 2953546}
  C12: {role: categorical, key: hex, modulo: 40000000, slot_size: 403346}
  C13: {role: categorical, key: hex, modulo: 40000000, slot_size: 10}
  C14: {role: categorical, key: hex, modulo: 40000000, slot_size: 2208}
  C15: {role: categorical, key: hex, modulo: 40000000, slot_size: 11938}
  C16: {role: categorical, key: hex, modulo: 40000000, slot_size: 155}
  C17: {role: categorical, key: hex, modulo: 40000000, slot_size: 4}
  C18: {role: categorical, key: hex, modulo: 40000000, slot_size: 976}
  C19: {role: categorical, key: hex, modulo: 40000000, slot_size: 14}
  C20: {role: categorical, key: hex, modulo: 40000000, slot_size: 39979772}
  C21: {role: categorical, key: hex, modulo: 40000000, slot_size: 25641295}
  C22: {role: categorical, key: hex, modulo: 40000000, slot_size: 39664985}
  C23: {role: categorical, key: hex, modulo: 40000000, slot_size: 585935}
  C24: {role: categorical, key: hex, modulo: 40000000, slot_size: 12972}
  C25: {role: categorical, key: hex, modulo: 40000000, slot_size: 108}
  C26: {role: categorical, key: hex, modulo: 40000000, slot_size: 36}
