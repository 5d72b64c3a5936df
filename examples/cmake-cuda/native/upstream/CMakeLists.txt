cmake_minimum_required(VERSION 3.25)
project(scale VERSION 1.0.0 LANGUAGES CXX CUDA)

add_library(scale SHARED src/scale.cu)
target_include_directories(scale PRIVATE include "${CUBLAS}/include")
target_link_libraries(scale PRIVATE "${CUBLAS}/lib/libcublas.so.13")
target_link_options(scale PRIVATE -static-libstdc++)
set_target_properties(scale PROPERTIES
    VERSION ${PROJECT_VERSION}
    SOVERSION 1
    INSTALL_RPATH "$ORIGIN"
    BUILD_WITH_INSTALL_RPATH ON
)

install(TARGETS scale LIBRARY DESTINATION lib)
