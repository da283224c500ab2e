"""The virtual GPU: stand-ins for CUDA, cuDNN and NVML under the real mxnet-cu112."""
