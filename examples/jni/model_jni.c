/* The native methods of example.Model. In another package, change `Java_example_` to match. */
#include <jni.h>

#include "libmodel.h"

static void throw_new(JNIEnv *env, const char *name, const char *message) {
    jclass type = (*env)->FindClass(env, name);
    if (type) (*env)->ThrowNew(env, type, message);
}

static void throw_error(JNIEnv *env, int status, const luthier_error *error) {
    int is_callers_fault = status == 1 || status == 4 || status == 5; /* arguments, data, weights */
    throw_new(env, is_callers_fault ? "java/lang/IllegalArgumentException" : "java/lang/IllegalStateException",
              error->message);
}

/* A direct buffer's memory, whatever its position and limit. NULL, with an exception, for any other object. */
static void *memory_of(JNIEnv *env, jobject buffer, size_t *bytes) {
    void *memory = buffer ? (*env)->GetDirectBufferAddress(env, buffer) : NULL;
    if (memory)
        *bytes = (size_t)(*env)->GetDirectBufferCapacity(env, buffer);
    else
        throw_new(env, "java/lang/IllegalArgumentException", "expected a direct ByteBuffer");
    return memory;
}

JNIEXPORT jint JNICALL Java_example_Model_inputBytes(JNIEnv *env, jclass type) {
    (void)env, (void)type;
    return (jint)model_inputs(NULL)[0].bytes;
}

JNIEXPORT jint JNICALL Java_example_Model_outputBytes(JNIEnv *env, jclass type) {
    (void)env, (void)type;
    return (jint)model_outputs(NULL)[0].bytes;
}

JNIEXPORT jlong JNICALL Java_example_Model_nativeOpen(JNIEnv *env, jclass type, jint threads, jobject weights) {
    (void)type;
    luthier_options options = {.size = sizeof options, .threads = threads};
    if (weights && !(options.weights_data = memory_of(env, weights, &options.weights_size))) return 0;
    model_context *context;
    luthier_error error;
    int status = model_open(&options, &context, &error);
    if (status != 0) throw_error(env, status, &error);
    return (jlong)(intptr_t)context;
}

JNIEXPORT void JNICALL Java_example_Model_nativeRun(JNIEnv *env, jclass type, jlong context, jobject input_buffer,
                                                    jobject output_buffer) {
    (void)type;
    luthier_tensor input = model_inputs(NULL)[0], output = model_outputs(NULL)[0];
    if (!(input.data = memory_of(env, input_buffer, &input.bytes))) return;
    if (!(output.data = memory_of(env, output_buffer, &output.bytes))) return;
    luthier_error error;
    int status = model_run((model_context *)(intptr_t)context, &input, 1, &output, 1, &error);
    if (status != 0) throw_error(env, status, &error);
}

JNIEXPORT void JNICALL Java_example_Model_nativeClose(JNIEnv *env, jclass type, jlong context) {
    (void)env, (void)type;
    model_close((model_context *)(intptr_t)context);
}
