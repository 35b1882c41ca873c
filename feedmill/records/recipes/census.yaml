# UCI Census-Income (KDD), for RecSDK's MMoE model.
fit_on: all
reserve_unknown: false
labels: [income_50k, marital_stat]
columns:
  age: dense
  class_worker: categorical
  det_ind_code: {role: categorical, key: integer}
  det_occ_code: {role: categorical, key: integer}
  education: categorical
  wage_per_hour: dense
  hs_college: categorical
  marital_stat:
    role: label
    values:
      Never married: 1
      Married-civilian spouse present: 0
      Married-spouse absent: 0
      Married-A F spouse present: 0
      Divorced: 0
      Separated: 0
      Widowed: 0
  major_ind_code: categorical
  major_occ_code: categorical
  race: categorical
  hisp_origin: categorical
  sex: categorical
  union_member: categorical
  unemp_reason: categorical
  full_or_part_emp: categorical
  capital_gains: dense
  capital_losses: dense
  stock_dividends: dense
  tax_filer_stat: categorical
  region_prev_res: categorical
  state_prev_res: categorical
  det_hh_fam_stat: categorical
  det_hh_summ: categorical
  instance_weight: dense
  mig_chg_msa: categorical
  mig_chg_reg: categorical
  mig_move_reg: categorical
  mig_same: categorical
  mig_prev_sunbelt: categorical
  num_emp: dense
  fam_under_18: categorical
  country_father: categorical
  country_mother: categorical
  country_self: categorical
  citizenship: categorical
  own_or_self: dense
  vet_question: categorical
  vet_benefits: dense
  weeks_worked: dense
  year: dense
  income_50k: {role: label, values: {"50000+.": 1, "- 50000.": 0}}
