format: 1
torch: 2.14.1
threads: 2
tests:
  TestBlock::test_step[small]:
    peak: 125829120
    unreleased: 4096
    unreleased_count: 1
    peak_sites:
      mylib/block.py::forward: 100663296
    unreleased_sites:
      mylib/rope.py::cached_freqs: 4096
    regions:
      forward/attention: {peak: 67108864}
    devices:
      - {peak: 125829120, unreleased: 4096}
      - {peak: 8388608, unreleased: 0}
  "test_awkward[a: b #c]":
    peak: 1
    unreleased: null
    unreleased_count: null
