import example.Model;
import java.nio.ByteBuffer;

/** Prints the exception that each wrong call to the example's class throws. */
public final class Misuse {
    static void attempt(Runnable call) {
        try {
            call.run();
            System.out.println("accepted");
        } catch (RuntimeException error) {
            System.out.println(error.getClass().getSimpleName() + ": " + error.getMessage());
        }
    }

    public static void main(String[] arguments) {
        ByteBuffer input = Model.newInput(), output = Model.newOutput();
        attempt(() -> new Model(-1, null));
        attempt(() -> new Model(1, ByteBuffer.allocate(8)));
        Model model = new Model(2, null);
        attempt(() -> model.run(ByteBuffer.allocate(input.capacity()), output));
        attempt(() -> model.run(null, output));
        attempt(() -> model.run(ByteBuffer.allocateDirect(4), output));
        attempt(() -> model.run(input, output.asReadOnlyBuffer()));
        attempt(() -> model.run(input, output));
        model.close();
        model.close();
        attempt(() -> model.run(input, output));
    }
}
