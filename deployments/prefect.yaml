# Written by `feedmill deployments`, which also adds a plan's schedules.
pull:
- prefect.deployments.steps.set_working_directory:
    directory: .
deployments:
- name: feedmill
  entrypoint: feedmill.flows.corpus.tokenize
  parameters: {}
  schedules: []
  work_pool:
    name: feedmill
- name: feedmill
  entrypoint: feedmill.flows.corpus.merge
  parameters: {}
  schedules: []
  work_pool:
    name: feedmill
- name: feedmill
  entrypoint: feedmill.flows.records.records
  parameters: {}
  schedules: []
  work_pool:
    name: feedmill
- name: feedmill
  entrypoint: feedmill.flows.checkpoints.checkpoint
  parameters: {}
  schedules: []
  work_pool:
    name: feedmill
- name: feedmill
  entrypoint: feedmill.flows.tasklogs.tasklogs
  parameters: {}
  schedules: []
  work_pool:
    name: feedmill
- name: feedmill
  entrypoint: feedmill.flows.serving.serving
  parameters: {}
  schedules: []
  work_pool:
    name: feedmill
- name: feedmill
  entrypoint: feedmill.flows.plans.nightly
  parameters: {}
  schedules: []
  work_pool:
    name: feedmill
- name: feedmill
  entrypoint: feedmill.flows.plans.dump
  parameters: {}
  schedules: []
  work_pool:
    name: feedmill
- name: feedmill
  entrypoint: feedmill.flows.plans.sweep
  parameters: {}
  schedules: []
  work_pool:
    name: feedmill
