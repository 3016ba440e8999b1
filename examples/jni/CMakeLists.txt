# Builds libmodel_jni.so, for a desktop JVM or as an Android project's external native build.
cmake_minimum_required(VERSION 3.18)
project(model_jni LANGUAGES C)

add_library(model_jni SHARED model_jni.c)

if(ANDROID)
    set(MODEL_FOLDER "${CMAKE_CURRENT_SOURCE_DIR}/model/${ANDROID_ABI}")
    # For devices with 16 KB pages. Luthier's own libraries are aligned so already.
    target_link_options(model_jni PRIVATE -Wl,-z,max-page-size=16384 -Wl,-z,common-page-size=16384)
else()
    set(MODEL_FOLDER "${CMAKE_CURRENT_SOURCE_DIR}/model/desktop")
    # Not REQUIRED, which would demand the AWT that a headless JDK lacks.
    find_package(JNI QUIET)
    if(NOT JAVA_INCLUDE_PATH)
        message(FATAL_ERROR "jni.h was not found: install a JDK, or set JAVA_HOME")
    endif()
    target_include_directories(model_jni PRIVATE "${JAVA_INCLUDE_PATH}" "${JAVA_INCLUDE_PATH2}")
endif()

# Gradle packages an imported library by itself, so it must not be in jniLibs too.
add_library(model SHARED IMPORTED)
set_target_properties(model PROPERTIES IMPORTED_LOCATION "${MODEL_FOLDER}/libmodel.so")
target_include_directories(model INTERFACE "${MODEL_FOLDER}")
target_link_libraries(model_jni PRIVATE model)
