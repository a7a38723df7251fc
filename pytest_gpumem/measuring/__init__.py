"""From a recording or a trace file to a `Measured`, with no pytest in it.

Not `measure`, which is the name of the public function.
"""
