"""Static quantization to int8, with a step for each channel that is folded into the weights.

`search.py` runs the stages, which are best read in this order:

    subject, padding      the folded float model, widened where that speeds up int8
    channels, operations  where each channel goes, and which nodes have an int8 kernel
    samples, holdout      the user's data, less the samples that will judge the result
    calibration           the value range of each channel
    sensitivity           how much of each channel's noise reaches the outputs
    costs, selection      which operations run in int8
    regions, scheme       the step of each channel
    qdq                   the ONNX nodes for all of that
"""
