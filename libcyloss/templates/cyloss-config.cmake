# Defines the target cyloss::cyloss. Its paths are relative to this file, so the tree can be moved.
if(NOT TARGET cyloss::cyloss)
  get_filename_component(_cyloss_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(_cyloss_prefix "${_cyloss_prefix}/../../.." ABSOLUTE)
  add_library(cyloss::cyloss SHARED IMPORTED)
  set_target_properties(cyloss::cyloss PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_cyloss_prefix}/include"
    IMPORTED_LOCATION "${_cyloss_prefix}/@LIBRARY@"
    IMPORTED_IMPLIB "${_cyloss_prefix}/lib/libcyloss.dll.a"  # read on Windows only
    IMPORTED_SONAME "@SONAME@")
  unset(_cyloss_prefix)
endif()
