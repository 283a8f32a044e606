# Buffers as torch tensors. DLPack's C exchange table, where torch has one, makes a tensor without calling Python.

cdef object torch = None, tensor_type = None
cdef Exchange* torch_exchange = NULL
cdef bint torch_has_cuda = False  # only its Python importer starts CUDA
cdef dict torch_recipes = {}


cdef inline int load_torch() except -1:
    global torch, tensor_type, torch_exchange
    if torch is None:
        module = libraries.load("torch")
        torch_exchange, tensor_type, torch = exchange_of(module.Tensor), module.Tensor, module
    return 0


# It does not wait for the sender's GPU work, so that the tensor is made while the GPU is busy. The caller must.
cdef unfinished_tensor(Buffer buffer):
    global torch_has_cuda
    cdef void* made
    cdef tuple recipe = torch_recipes.get(buffer.dtype)
    if recipe is None:
        load_torch()
        recipe = torch_recipes[buffer.dtype] = interop_torch.recipe(buffer.dtype)
    if buffer.explicit_strides is not None:
        for extent, stride in zip(buffer.shape, buffer.explicit_strides):
            if extent > 1 and stride < 0:
                raise ValueError(f"torch cannot view negative strides {buffer.strides}: copy the buffer first")
    cdef Mapping mapping = buffer._reference.map(buffer.readonly, True)
    cdef int device_type = DLPACK_CPU if mapping.device < 0 else DLPACK_CUDA, device = max(mapping.device, 0)
    if not torch_exchange or (mapping.device >= 0 and not torch_has_cuda):
        tensor = torch.from_dlpack(capsule.pack(buffer, buffer.address(mapping), (device_type, device), recipe[0]))
        torch_has_cuda |= mapping.device >= 0
    elif torch_exchange.adopt(
        manage(
            buffer, buffer.address(mapping), device_type, device, recipe[0], buffer.dtype.itemsize, buffer.shape,
            buffer.explicit_strides,
        ),
        &made,
    ):
        raise_current_error()
    else:
        tensor = <object>made
        Py_XDECREF(<PyObject*>made)
    return tensor if recipe[1] is None else tensor.view(recipe[1])


cdef extern from *:
    """
    #define raise_current_error() (-1)
    """
    int raise_current_error() except -1
