format: 1
torch: 2.14.1
tests:
  test_training_step:
    peak: 58081723548
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/dry_run/test_7b_training_step.py::forward: 131072000
      examples/dry_run/test_7b_training_step.py::test_training_step: 57950651548
