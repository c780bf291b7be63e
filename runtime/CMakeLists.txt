hotforge_layer(runtime PUBLIC hotforge_tuner)
