import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.util.concurrent.atomic.AtomicInteger;

/** Each request runs on a new thread, and collects garbage. */
public class Server {
    public static void main(String[] arguments) throws Exception {
        var count = new AtomicInteger();
        var server = HttpServer.create(new InetSocketAddress(8000), 0);
        server.setExecutor(task -> new Thread(task).start());
        server.createContext("/", exchange -> {
            System.gc();
            byte[] body = Integer.toString(count.incrementAndGet()).getBytes();
            exchange.sendResponseHeaders(200, body.length);
            exchange.getResponseBody().write(body);
            exchange.close();
        });
        server.start();
    }
}
