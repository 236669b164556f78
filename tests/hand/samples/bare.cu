#include "rows.cuh"
