format: 2
torch: 2.14.1
plugin: 0.3.0
card: "NVIDIA H100 80GB HBM3"
tests:
  test_largest_batch:
    peak: 16963215656
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/dry_run/test_largest_batch.py::train: 16963215656
    reserved_peak: 18039701504
    peak_lines: {x96a82b38: 106496, x96a872ec: 16963109160}
    fixtures:
      step: {peak: 8300432236, held: 6225318252, unreleased: 0}
