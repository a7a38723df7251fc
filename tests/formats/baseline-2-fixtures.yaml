format: 2
torch: 2.14.1
plugin: 0.2.0
card: "NVIDIA H100 80GB HBM3"
tests:
  test_step:
    peak: 4096
    unreleased: 0
    unreleased_count: 0
    read_unknown: true
    reserved_peak: 2097152
    pinned: 1048576
    garbage: 512
    fixtures:
      TestIt.setUpClass: {peak: 30, held: 20, unreleased: null, garbage: 5}
      model: {peak: 3, held: 2, unreleased: 1}
