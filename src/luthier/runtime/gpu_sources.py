"""The C files that implement gpu.h. They also need files.c."""

OPENCL_SOURCES = ("gpu_opencl.c", "gpu_opencl_devices.c", "gpu_opencl_errors.c", "gpu_opencl_programs.c")
CUDA_SOURCES = ("gpu_cuda.c", "gpu_cuda_devices.c", "gpu_cuda_programs.c")
GPU_SOURCES = (*OPENCL_SOURCES, *CUDA_SOURCES)
