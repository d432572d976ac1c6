from cyloss._cpu cimport *
