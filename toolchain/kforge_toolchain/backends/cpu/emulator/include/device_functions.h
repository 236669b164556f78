// The prelude already declares all that CUDA has under this name.
