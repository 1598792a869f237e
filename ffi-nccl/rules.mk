INSTALLS += install-nccl

.PHONY: install-nccl
install-nccl: build
	install -D $(RELEASE)/libputlane_nccl.so $(DEST)/lib/libputlane-nccl.so
