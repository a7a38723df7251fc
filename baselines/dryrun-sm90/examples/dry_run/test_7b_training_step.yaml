format: 3
torch: 2.14.1
plugin: 0.4.0
card: "NVIDIA H100 80GB HBM3"
tests:
  test_training_step:
    peak: 58081723548
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/dry_run/test_7b_training_step.py::LanguageModel.forward: 131072000
      examples/dry_run/test_7b_training_step.py::test_training_step: 57950651548
    reserved_peak: 65326284800
    peak_lines: {x13cf03f6: 131072000, xbd7b1a46: 14500241416, xbd7b2552: 14483464192, xbd7b37a6: 28966929548, xbd7ba639: 16392}
    kinds: {gradients: 14483464192, optimizer: 28966929548, other: 131088400, temporaries: 16777216, weights: 14483464192}
    modules: {LanguageModel: 131072000}
    allocated: 143790846652
    area: 230767021628252
    functions:
      examples/dry_run/test_7b_training_step.py::Attention.forward: {peak: 1925186048, allocated: 10217341952, per_step: 38010896, kept: 1216348672, lines: {x304b: 155189248, x78d4: 671088640, x9d27: 545260032, xab01: 553648128}}
      examples/dry_run/test_7b_training_step.py::Block.forward: {peak: 11568415232, allocated: 30619485184, per_step: 302006272, kept: 9571909632, lines: {x2453: 8069840896, x5a6a: 2961441280, xbca9: 537133056}}
      examples/dry_run/test_7b_training_step.py::LanguageModel.forward: {peak: 11848393472, allocated: 30952984080, kept: 786944, lines: {x03f6: 278929408, x198c: 11551638016, x933c: 16777216, xa8ae: 524288}}
      examples/dry_run/test_7b_training_step.py::rotate: {peak: 683671552, allocated: 5368709120, per_step: 20971520, kept: 675282944, lines: {xa106: 683671552}}
