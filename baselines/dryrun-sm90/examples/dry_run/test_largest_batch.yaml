format: 3
torch: 2.14.1
plugin: 0.4.0
card: "NVIDIA H100 80GB HBM3"
tests:
  test_largest_batch:
    peak: 15658352936
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/dry_run/test_largest_batch.py::train: 15658352936
    reserved_peak: 16647192576
    peak_lines: {x96a82b38: 98304, x96a872ec: 15658254632}
    kinds: {activations: 12512526624, other: 98312, temporaries: 3145728000}
    modules: {TransformerEncoderLayer: 10939662624}
    allocated: 68362451457
    area: 6601034643145
    functions:
      examples/dry_run/test_largest_batch.py::train: {peak: 15658352936, allocated: 68362451457, per_step: 617545744, kept: 12887767840, lines: {x2b38: 98304, x72ec: 15658254632}}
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
        reserved_peak: 9198108672
        peak_lines: {x76bb7963: 1812897792, x76bbd0d2: 262208000, x96a82b38: 8192, x96a837a6: 4150212460, x96a872ec: 2075105792}
        held_lines: {x76bb7963: 1812897792, x76bbd0d2: 262208000, x96a837a6: 4150212460}
        kinds: {optimizer: 4150212460, weights: 2075105792}
        modules: {TransformerEncoderLayer: 1812897792}
        allocated: 15682592000
        area: 7543257658276
        functions:
          examples/dry_run/test_largest_batch.py::train: {peak: 6225326444, allocated: 13607486208, per_step: 50413584, kept: 7035109000, lines: {x2b38: 8192, x37a6: 4150212460, x72ec: 2075105792}}
