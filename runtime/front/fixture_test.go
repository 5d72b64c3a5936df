package main

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// TestMain lets this test binary stand in for llama-server. The real one is driven by the server crate's tests.
func TestMain(m *testing.M) {
	if slices.Contains(os.Args, "--model") {
		fakeRunner()
	}
	slog.SetDefault(slog.New(slog.DiscardHandler))
	os.Exit(m.Run())
}

// fakeRunner answers with the request and the command line that it got. A few prompts make it misbehave.
func fakeRunner() {
	flag := func(name string) string { return os.Args[slices.Index(os.Args, name)+1] }
	if strings.Contains(flag("--model"), "unloadable") {
		fmt.Fprintln(os.Stderr, "loading\nerror: too large\nhint: use less")
		os.Exit(1)
	}
	panic(http.ListenAndServe("127.0.0.1:"+flag("--port"), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		request := object{}
		_ = json.NewDecoder(r.Body).Decode(&request)
		request["pid"], request["args"] = os.Getpid(), strings.Join(os.Args, " ")
		echo, _ := json.Marshal(request)
		if r.URL.Path != "/completion" {
			w.Write(echo)
			return
		}
		event, _ := json.Marshal(object{"content": string(echo)})
		fmt.Fprintf(w, "data: %s\n\n", event)
		w.(http.Flusher).Flush()
		switch request["prompt"] {
		case "hang":
			<-r.Context().Done()
		case "crash":
			fmt.Fprintln(os.Stderr, "error: the device is gone")
			os.Exit(1)
		}
		fmt.Fprint(w, "data: {\"stop\": true, \"stop_type\": \"eos\"}\n\n")
	})))
}

// ggufHeader has a context length of 1,000, an array, and one tensor of 3 by 5.
func ggufHeader() (file []byte) {
	put := func(values ...any) {
		for _, value := range values {
			if text, isText := value.(string); isText {
				file = append(binary.LittleEndian.AppendUint64(file, uint64(len(text))), text...)
			} else {
				file, _ = binary.Append(file, binary.LittleEndian, value)
			}
		}
	}
	put([]byte("GGUF"), uint32(3), uint64(1), uint64(4))
	put("general.architecture", uint32(typeString), "llama")
	put("tokens", uint32(typeArray), uint32(typeString), uint64(2), "a", "bc")
	put("negative", uint32(3), int16(-2))
	put("llama.context_length", uint32(4), uint32(1000))
	put("weight", uint32(2), uint64(3), uint64(5), uint32(0), uint64(0))
	return file
}

type fixture struct {
	*testing.T
	root, url string
	front     *front
}

// newFixture serves the plain files a and b, with room for three requests.
func newFixture(t *testing.T) *fixture {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	f := &fixture{T: t, root: t.TempDir()}
	f.write("a.gguf", ggufHeader())
	f.write("b.gguf", ggufHeader())
	f.front = newFront(settings{models: f.root, runner: self, keepAlive: forever, contextLength: 4096, maxQueue: 3})
	server := httptest.NewServer(f.front.handler(true))
	f.url = server.URL
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
		f.front.scheduler.close()
	})
	return f
}

func (f *fixture) write(name string, content []byte) {
	path := filepath.Join(f.root, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		f.Fatal(err)
	}
	if err := os.WriteFile(path, content, 0o644); err != nil {
		f.Fatal(err)
	}
}

// store writes a manifest, and a blob for each of its layers.
func (f *fixture) store(path string, layers map[string]string) {
	layers["model"] = string(ggufHeader())
	var descriptors []object
	for kind, content := range layers {
		digest := fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
		f.write("blobs/sha256-"+digest, []byte(content))
		descriptors = append(descriptors, object{"mediaType": "application/vnd.ollama.image." + kind, "digest": "sha256:" + digest})
	}
	manifest, _ := json.Marshal(object{"layers": descriptors})
	f.write("manifests/"+path, manifest)
}

// open sends a GET if there is no body.
func (f *fixture) open(path, body string) *http.Response {
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	request, _ := http.NewRequest(method, f.url+path, strings.NewReader(body))
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		f.Error(err)
		return &http.Response{Body: http.NoBody}
	}
	return response
}

func (f *fixture) expect(path, body string, status int, parts ...string) string {
	f.Helper()
	response := f.open(path, body)
	defer response.Body.Close()
	reply, _ := io.ReadAll(response.Body)
	if response.StatusCode != status || slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(string(reply), part) }) {
		f.Errorf("%s %.200s\ngot  %d %s\nwant %d %q", path, body, response.StatusCode, reply, status, parts)
	}
	return string(reply)
}

// forwarded is what the runner got for a raw prompt with these fields.
func (f *fixture) forwarded(fields string) (echo object) {
	f.Helper()
	var reply struct{ Response string }
	_ = json.Unmarshal([]byte(f.expect("/api/generate", `{"prompt": "p", "raw": true, "stream": false, `+fields+`}`, 200)), &reply)
	if err := json.Unmarshal([]byte(reply.Response), &echo); err != nil {
		f.Error(err)
	}
	return echo
}

func (f *fixture) eventually(condition func() bool) {
	f.Helper()
	for started := time.Now(); !condition(); time.Sleep(2 * time.Millisecond) {
		if time.Since(started) > time.Minute {
			f.Fatal("gave up waiting")
		}
	}
}
