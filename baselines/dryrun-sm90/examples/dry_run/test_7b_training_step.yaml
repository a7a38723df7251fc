format: 2
torch: 2.14.1
plugin: 0.2.0
card: "NVIDIA H100 80GB HBM3"
tests:
  test_training_step:
    peak: 58081723548
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/dry_run/test_7b_training_step.py::forward: 131072000
      examples/dry_run/test_7b_training_step.py::test_training_step: 57950651548
    reserved_peak: 65254981632
