format: 3
torch: 2.14.1
plugin: 0.4.0
card: "NVIDIA GeForce RTX 4090"
tests:
  test_largest_batch:
    peak: 15658353080
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/dry_run/test_largest_batch.py::train: 15658353080
    reserved_peak: 16649289728
    peak_lines: {x96a82b38: 98304, x96a872ec: 15658254776}
    kinds: {activations: 12512526768, other: 98312, temporaries: 3145728000}
    modules: {TransformerEncoderLayer: 10939662768}
    allocated: 67456474257
    area: 6868078153609
    functions:
      examples/dry_run/test_largest_batch.py::train: {peak: 15658353080, allocated: 67456474257, per_step: 617545752, kept: 12850019240, lines: {x2b38: 98304, x72ec: 15658254776}}
    fixtures:
      step:
        peak: 8300432236
        unreleased: 0
        held: 6225318252
        peak_sites:
          examples/dry_run/test_largest_batch.py::step: 2075105792
          examples/dry_run/test_largest_batch.py::train: 6225326444
        held_sites:
          examples/dry_run/test_largest_batch.py::step: 2075105792
          examples/dry_run/test_largest_batch.py::train: 4150212460
        reserved_peak: 9200205824
        peak_lines: {x76bb7963: 1812897792, x76bbd0d2: 262208000, x96a82b38: 8192, x96a837a6: 4150212460, x96a872ec: 2075105792}
        held_lines: {x76bb7963: 1812897792, x76bbd0d2: 262208000, x96a837a6: 4150212460}
        kinds: {optimizer: 4150212460, weights: 2075105792}
        modules: {TransformerEncoderLayer: 1812897792}
        allocated: 15649814928
        area: 7562853978900
        functions:
          examples/dry_run/test_largest_batch.py::train: {peak: 6225326444, allocated: 13574709136, per_step: 50413592, kept: 7035109136, lines: {x2b38: 8192, x37a6: 4150212460, x72ec: 2075105792}}
