format: 3
torch: 2.14.1
threads: 2
plugin: 0.4.0
recorder: "tracker"
tests:
  test_predict:
    peak: 4734976
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::Attention.forward: 3948544
      examples/tiny_gpt.py::Block.forward: 524288
      examples/tiny_gpt.py::TinyGPT.forward: 262144
    peak_lines: {x61274523: 262144, x6127ec53: 262144, x66740c47: 1048576, x66743231: 2097152, x66748eb6: 786432, x6674c990: 16384, xdacabf7a: 262144}
    kinds: {temporaries: 4734976}
    modules: {Attention: 3948544, Block: 524288, TinyGPT: 262144}
    allocated: 24461368
    area: 128770144
    functions:
      examples/tiny_gpt.py::Attention.forward: {peak: 3948544, allocated: 13172760, kept: 1310732, lines: {x0c47: 1048576, x3231: 2097152, x8eb6: 786432, xc990: 16384}}
      examples/tiny_gpt.py::Block.forward: {peak: 4472832, allocated: 20004888, kept: 528384, lines: {x4523: 262144, xec53: 4210688}}
      examples/tiny_gpt.py::TinyGPT.forward: {peak: 4734976, allocated: 24461336, lines: {xbf7a: 4734976}}
      examples/tiny_gpt.py::predict: {peak: 4734976, allocated: 24461368, lines: {x04e7: 4734976}}
    fixtures:
      model:
        peak: 3691520
        unreleased: 0
        held: 3691520
        held_sites:
          examples/tiny_gpt.py::Attention.__init__: 528384
          examples/tiny_gpt.py::Block.__init__: 1057792
          examples/tiny_gpt.py::TinyGPT.__init__: 2105344
        held_lines: {x176101e6: 132096, x17619abf: 396288, x93560e45: 1056768, x9356c23a: 1048576, x98286235: 4096, x982881ba: 1053696}
        kinds: {weights: 3691520}
        modules: {Attention: 528384, Block: 1057792, TinyGPT: 2105344}
        allocated: 3691520
        area: 50267136
        functions:
          examples/tiny_gpt.py::Attention.__init__: {peak: 528384, allocated: 528384, lines: {x01e6: 132096, x9abf: 396288}}
          examples/tiny_gpt.py::Block.__init__: {peak: 1586176, allocated: 1586176, lines: {x198f: 528384, x6235: 4096, x81ba: 1053696}}
          examples/tiny_gpt.py::TinyGPT.__init__: {peak: 3691520, allocated: 3691520, lines: {x0e45: 1056768, x3d55: 1586176, xc23a: 1048576}}
      tokens:
        peak: 4096
        unreleased: 0
        held: 4096
        held_sites:
          examples/test_tiny_gpt.py::tokens: 4096
        held_lines: {x6c9890e5: 4096}
        allocated: 4096
        area: 4096
  test_regions:
    peak: 23314448
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::Attention.forward: 4227088
      examples/tiny_gpt.py::Block.forward: 6307840
      examples/tiny_gpt.py::TinyGPT.forward: 4456448
      examples/tiny_gpt.py::next_token_loss: 8323072
    regions:
      inference: {peak: 4734976, peak_sites: {"examples/tiny_gpt.py::Attention.forward": 3948544, "examples/tiny_gpt.py::Block.forward": 524288, "examples/tiny_gpt.py::TinyGPT.forward": 262144}, peak_lines: {x61274523: 262144, x6127ec53: 262144, x66740c47: 1048576, x66743231: 2097152, x66748eb6: 786432, x6674c990: 16384, xdacabf7a: 262144}, kinds: {temporaries: 4734976}, modules: {Attention: 3948544, Block: 524288, TinyGPT: 262144}}
      training: {peak: 23314448, peak_sites: {"examples/tiny_gpt.py::Attention.forward": 4227088, "examples/tiny_gpt.py::Block.forward": 6307840, "examples/tiny_gpt.py::TinyGPT.forward": 4456448, "examples/tiny_gpt.py::next_token_loss": 8323072}, peak_lines: {x61274523: 5251072, x6127ec53: 1056768, x66740c47: 1048592, x66743231: 2097152, x66748818: 1048576, x6674c990: 32768, x90f42524: 8323072, xdacabf7a: 4456448}, kinds: {activations: 14991376, other: 8323072}, modules: {Attention: 4227088, Block: 6307840, TinyGPT: 4456448}}
    peak_lines: {x61274523: 5251072, x6127ec53: 1056768, x66740c47: 1048592, x66743231: 2097152, x66748818: 1048576, x6674c990: 32768, x90f42524: 8323072, xdacabf7a: 4456448}
    kinds: {activations: 14991376, other: 8323072}
    modules: {Attention: 4227088, Block: 6307840, TinyGPT: 4456448}
    allocated: 57249816
    area: 547394140
    functions:
      examples/tiny_gpt.py::Attention.forward: {peak: 6586384, allocated: 26345520, kept: 4456480, lines: {x0c47: 2097168, x3231: 3145728, x8818: 524288, x8eb6: 786432}}
      examples/tiny_gpt.py::Block.forward: {peak: 10797072, allocated: 40009776, kept: 1589248, lines: {x4523: 5513216, xec53: 5283856}}
      examples/tiny_gpt.py::TinyGPT.forward: {peak: 14991376, allocated: 48922672, lines: {xbf7a: 14991376}}
      examples/tiny_gpt.py::next_token_loss: {peak: 8323072, allocated: 8327144, lines: {x2524: 8323072}}
    fixtures:
      model:
        peak: 3691520
        unreleased: 0
        held: 3691520
        held_sites:
          examples/tiny_gpt.py::Attention.__init__: 528384
          examples/tiny_gpt.py::Block.__init__: 1057792
          examples/tiny_gpt.py::TinyGPT.__init__: 2105344
        held_lines: {x176101e6: 132096, x17619abf: 396288, x93560e45: 1056768, x9356c23a: 1048576, x98286235: 4096, x982881ba: 1053696}
        kinds: {weights: 3691520}
        modules: {Attention: 528384, Block: 1057792, TinyGPT: 2105344}
        allocated: 3691520
        area: 50267136
        functions:
          examples/tiny_gpt.py::Attention.__init__: {peak: 528384, allocated: 528384, lines: {x01e6: 132096, x9abf: 396288}}
          examples/tiny_gpt.py::Block.__init__: {peak: 1586176, allocated: 1586176, lines: {x198f: 528384, x6235: 4096, x81ba: 1053696}}
          examples/tiny_gpt.py::TinyGPT.__init__: {peak: 3691520, allocated: 3691520, lines: {x0e45: 1056768, x3d55: 1586176, xc23a: 1048576}}
      tokens:
        peak: 4096
        unreleased: 0
        held: 4096
        held_sites:
          examples/test_tiny_gpt.py::tokens: 4096
        held_lines: {x6c9890e5: 4096}
        allocated: 4096
        area: 4096
  test_steady_state:
    peak: 30697596
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::Attention.forward: 4227088
      examples/tiny_gpt.py::Block.forward: 6307840
      examples/tiny_gpt.py::TinyGPT.forward: 4456448
      examples/tiny_gpt.py::next_token_loss: 8323072
      examples/tiny_gpt.py::train_step: 7383148
    peak_lines: {x2e8037a6: 7383148, x61274523: 5251072, x6127ec53: 1056768, x66740c47: 1048592, x66743231: 2097152, x66748818: 1048576, x6674c990: 32768, x90f42524: 8323072, xdacabf7a: 4456448}
    kinds: {activations: 14958608, optimizer: 7383148, temporaries: 8355840}
    modules: {Attention: 4227088, Block: 6307840, TinyGPT: 4456448}
    allocated: 394191948
    area: 28178079796
    functions:
      examples/tiny_gpt.py::Attention.forward: {peak: 6586384, allocated: 65863800, kept: 10551336, lines: {x0c47: 2097168, x3231: 3145728, x8818: 524288, x8eb6: 786432}}
      examples/tiny_gpt.py::Block.forward: {peak: 10797072, allocated: 100024440, kept: 7888896, lines: {x4523: 5513216, xec53: 5283856}}
      examples/tiny_gpt.py::TinyGPT.forward: {peak: 14991376, allocated: 122306680, lines: {xbf7a: 14991376}}
      examples/tiny_gpt.py::next_token_loss: {peak: 8323072, allocated: 41635720, kept: 4161540, lines: {x2524: 8323072}}
      examples/tiny_gpt.py::train_step: {peak: 30697596, allocated: 394191948, kept: 20490416, lines: {x37a6: 7383148, x4492: 23314448}}
    fixtures:
      model:
        peak: 3691520
        unreleased: 0
        held: 3691520
        held_sites:
          examples/tiny_gpt.py::Attention.__init__: 528384
          examples/tiny_gpt.py::Block.__init__: 1057792
          examples/tiny_gpt.py::TinyGPT.__init__: 2105344
        held_lines: {x176101e6: 132096, x17619abf: 396288, x93560e45: 1056768, x9356c23a: 1048576, x98286235: 4096, x982881ba: 1053696}
        kinds: {weights: 3691520}
        modules: {Attention: 528384, Block: 1057792, TinyGPT: 2105344}
        allocated: 3691520
        area: 50267136
        functions:
          examples/tiny_gpt.py::Attention.__init__: {peak: 528384, allocated: 528384, lines: {x01e6: 132096, x9abf: 396288}}
          examples/tiny_gpt.py::Block.__init__: {peak: 1586176, allocated: 1586176, lines: {x198f: 528384, x6235: 4096, x81ba: 1053696}}
          examples/tiny_gpt.py::TinyGPT.__init__: {peak: 3691520, allocated: 3691520, lines: {x0e45: 1056768, x3d55: 1586176, xc23a: 1048576}}
      tokens:
        peak: 4096
        unreleased: 0
        held: 4096
        held_sites:
          examples/test_tiny_gpt.py::tokens: 4096
        held_lines: {x6c9890e5: 4096}
        allocated: 4096
        area: 4096
  test_train_step:
    peak: 23314448
    unreleased: 0
    unreleased_count: 0
    peak_sites:
      examples/tiny_gpt.py::Attention.forward: 4227088
      examples/tiny_gpt.py::Block.forward: 6307840
      examples/tiny_gpt.py::TinyGPT.forward: 4456448
      examples/tiny_gpt.py::next_token_loss: 8323072
    peak_lines: {x61274523: 5251072, x6127ec53: 1056768, x66740c47: 1048592, x66743231: 2097152, x66748818: 1048576, x6674c990: 32768, x90f42524: 8323072, xdacabf7a: 4456448}
    kinds: {activations: 14958608, temporaries: 8355840}
    modules: {Attention: 4227088, Block: 6307840, TinyGPT: 4456448}
    allocated: 84744908
    area: 5327592260
    functions:
      examples/tiny_gpt.py::Attention.forward: {peak: 6586384, allocated: 13172760, kept: 3145748, lines: {x0c47: 2097168, x3231: 3145728, x8818: 524288, x8eb6: 786432}}
      examples/tiny_gpt.py::Block.forward: {peak: 10797072, allocated: 20004888, kept: 1060864, lines: {x4523: 5513216, xec53: 5283856}}
      examples/tiny_gpt.py::TinyGPT.forward: {peak: 14991376, allocated: 24461336, lines: {xbf7a: 14991376}}
      examples/tiny_gpt.py::next_token_loss: {peak: 8323072, allocated: 8327144, lines: {x2524: 8323072}}
      examples/tiny_gpt.py::train_step: {peak: 23314448, allocated: 84744908, kept: 13928588, lines: {x4492: 23314448}}
    fixtures:
      model:
        peak: 3691520
        unreleased: 0
        held: 3691520
        held_sites:
          examples/tiny_gpt.py::Attention.__init__: 528384
          examples/tiny_gpt.py::Block.__init__: 1057792
          examples/tiny_gpt.py::TinyGPT.__init__: 2105344
        held_lines: {x176101e6: 132096, x17619abf: 396288, x93560e45: 1056768, x9356c23a: 1048576, x98286235: 4096, x982881ba: 1053696}
        kinds: {weights: 3691520}
        modules: {Attention: 528384, Block: 1057792, TinyGPT: 2105344}
        allocated: 3691520
        area: 50267136
        functions:
          examples/tiny_gpt.py::Attention.__init__: {peak: 528384, allocated: 528384, lines: {x01e6: 132096, x9abf: 396288}}
          examples/tiny_gpt.py::Block.__init__: {peak: 1586176, allocated: 1586176, lines: {x198f: 528384, x6235: 4096, x81ba: 1053696}}
          examples/tiny_gpt.py::TinyGPT.__init__: {peak: 3691520, allocated: 3691520, lines: {x0e45: 1056768, x3d55: 1586176, xc23a: 1048576}}
      tokens:
        peak: 4096
        unreleased: 0
        held: 4096
        held_sites:
          examples/test_tiny_gpt.py::tokens: 4096
        held_lines: {x6c9890e5: 4096}
        allocated: 4096
        area: 4096
