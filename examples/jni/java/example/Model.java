package example;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/** A model with one input and one output. Threads that share it take turns; to run side by side, open one each. */
public final class Model implements AutoCloseable {
    static {
        System.loadLibrary("model_jni");
    }

    private long context;

    /**
     * @param threads how many to run on, the caller's included, or 0 for the default
     * @param weights a direct buffer with the .params file, read only here, or null for the library's own weights
     */
    public Model(int threads, ByteBuffer weights) {
        context = nativeOpen(threads, weights);
    }

    public static ByteBuffer newInput() {
        return ByteBuffer.allocateDirect(inputBytes()).order(ByteOrder.nativeOrder());
    }

    public static ByteBuffer newOutput() {
        return ByteBuffer.allocateDirect(outputBytes()).order(ByteOrder.nativeOrder());
    }

    /** One inference, with no copy. Both buffers are used whole, whatever their positions. */
    public synchronized void run(ByteBuffer input, ByteBuffer output) {
        if (context == 0) throw new IllegalStateException("the model is closed");
        if (output.isReadOnly()) throw new IllegalArgumentException("the output buffer is read-only");
        nativeRun(context, input, output);
    }

    @Override
    public synchronized void close() {
        nativeClose(context);
        context = 0;
    }

    private static native int inputBytes();

    private static native int outputBytes();

    private static native long nativeOpen(int threads, ByteBuffer weights);

    private static native void nativeRun(long context, ByteBuffer input, ByteBuffer output);

    private static native void nativeClose(long context);
}
