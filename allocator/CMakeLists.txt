berth_layer(allocator)
