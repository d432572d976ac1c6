#pragma once

#include <map>
#include <string>

#include "api.h"
#include "kernel.h"

struct CUfunc_st {
    CUmodule module;
    std::string name;
    Kernel kernel = {};
    int max_dynamic_shared_bytes = 0;
};

struct CUmod_st {
    CUcontext context;
    int context_generation;
    std::string ptx;
    std::map<std::string, CUfunc_st> functions = {};  // those that have been asked for
};
