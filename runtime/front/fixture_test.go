package main

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// ggufHeader has a context length of 1,000, an array, and one tensor of 3 by 5.
func ggufHeader() []byte {
	var file []byte
	put := func(values ...any) {
		for _, value := range values {
			if text, isText := value.(string); isText {
				file = binary.LittleEndian.AppendUint64(file, uint64(len(text)))
				file = append(file, text...)
			} else {
				file, _ = binary.Append(file, binary.LittleEndian, value)
			}
		}
	}

	put([]byte("GGUF"), uint32(3)) // the version
	put(uint64(1), uint64(4))      // the numbers of tensors and fields

	put("general.architecture", uint32(typeString), "llama")
	put("tokens", uint32(typeArray), uint32(typeString), uint64(2), "a", "bc")
	put("negative", uint32(typeInt16), int16(-2))
	put("llama.context_length", uint32(typeUint32), uint32(1000))

	put("weight", uint32(2), uint64(3), uint64(5)) // two dimensions
	put(uint32(0), uint64(0))                      // the type and the offset
	return file
}

// A fixture is a front on a loopback port, over the fake runner and a folder of its own.
type fixture struct {
	*testing.T
	root  string
	url   string
	front *front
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
	f.front = newFront(settings{
		models:        f.root,
		runner:        self,
		keepAlive:     forever,
		contextLength: 4096,
		maxQueue:      3,
		maxLoaded:     1,
		parallel:      1,
		origins:       allowedOrigins("https://*.shop.example, http://one.example"),
	})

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
	manifest := object{}
	var descriptors []object
	for kind, content := range layers {
		digest := fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
		f.write("blobs/sha256-"+digest, []byte(content))
		descriptor := object{"mediaType": layerTypePrefix + kind, "digest": "sha256:" + digest}
		if kind == "config" {
			manifest["config"] = descriptor
		} else {
			descriptors = append(descriptors, descriptor)
		}
	}
	manifest["layers"] = descriptors
	f.write("manifests/"+path, []byte(toJSON(manifest)))
}

// open sends a POST, or a GET if there is no body, and leaves the reply unread.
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

// expect checks the status of the reply, and that it contains every one of the parts.
func (f *fixture) expect(path, body string, status int, parts ...string) string {
	f.Helper()
	response := f.open(path, body)
	defer response.Body.Close()
	content, _ := io.ReadAll(response.Body)
	reply := string(content)

	isExpected := response.StatusCode == status
	for _, part := range parts {
		isExpected = isExpected && strings.Contains(reply, part)
	}
	if !isExpected {
		f.Errorf("%s %.200s\ngot  %d %s\nwant %d %q",
			path, body, response.StatusCode, reply, status, parts)
	}
	return reply
}

// forwarded sends a raw prompt with these fields, and returns the fake runner's echo.
func (f *fixture) forwarded(fields string) object {
	f.Helper()
	request := `{"prompt": "p", "raw": true, "stream": false, ` + fields + `}`
	body := f.expect("/api/generate", request, 200)

	var reply struct{ Response string }
	if err := json.Unmarshal([]byte(body), &reply); err != nil {
		f.Error(err)
	}
	var echo object
	if err := json.Unmarshal([]byte(reply.Response), &echo); err != nil {
		f.Error(err)
	}
	return echo
}

func (f *fixture) eventually(condition func() bool) {
	f.Helper()
	started := time.Now()
	for !condition() {
		if time.Since(started) > time.Minute {
			f.Fatal("gave up waiting")
		}
		time.Sleep(2 * time.Millisecond)
	}
}
