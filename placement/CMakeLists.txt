berth_layer(placement ABOVE kernels)
