import example.Model;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.FloatBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Paths;

/** Prints the output for a file of raw float32 elements: Main INPUT [WEIGHTS] */
public final class Main {
    public static void main(String[] arguments) throws IOException {
        ByteBuffer weights = arguments.length > 1 ? map(arguments[1]) : null;
        try (Model model = new Model(2, weights)) {
            ByteBuffer output = Model.newOutput();
            model.run(map(arguments[0]), output);
            for (FloatBuffer values = output.asFloatBuffer(); values.hasRemaining(); ) {
                System.out.println(values.get());
            }
        }
    }

    private static ByteBuffer map(String path) throws IOException {
        try (FileChannel file = FileChannel.open(Paths.get(path))) {
            return file.map(FileChannel.MapMode.READ_ONLY, 0, file.size());
        }
    }
}
